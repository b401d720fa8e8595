"""The YAML configuration file. No network imports.

schema        every setting, as an annotated dataclass field
annotations   what a field can declare besides its type and its msgspec constraints
yaml_reader   bytes -> YAML values with line numbers
decoder       YAML values -> the schema's types, validated by msgspec
loader        file -> Config, with the rules that involve several settings
reloader      polls the file for edits
"""
