from prefix_router.cli.main import app

app(prog_name="prefix-router")
