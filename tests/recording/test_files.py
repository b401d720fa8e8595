from random import Random

from prefix_router.observability.recording.files import RotatingWriter

HEADER = b"header\n"


def test_writers_stay_under_the_size_limit_by_deleting_the_oldest_files(tmp_path):
    (tmp_path / "notes.jsonl").write_text("Not a recording file.")
    writers, random = [RotatingWriter(tmp_path, 32_000) for _ in range(3)], Random(0)

    for index in range(600):
        random.choice(writers).append_lines(HEADER, b"%d %s\n" % (index, b"x" * random.randrange(400)))
        assert sum(file.stat().st_size for file in tmp_path.glob("traffic-*")) <= 32_000

    files = [file.read_bytes() for file in tmp_path.glob("traffic-*")]
    retained = {int(line.split()[0]) for file in files for line in file.splitlines()[1:]}
    assert all(file.startswith(HEADER) for file in files)
    assert retained >= set(range(550, 600)) and min(retained) > 300
    assert (tmp_path / "notes.jsonl").exists()


def test_deleted_file_is_replaced_by_one_with_a_header(tmp_path):
    writer = RotatingWriter(tmp_path / "traffic", 32_000)
    writer.append_lines(HEADER, b"first\n")
    next(writer.directory.iterdir()).unlink()

    writer.append_lines(HEADER, b"second\n")

    assert [file.read_bytes() for file in writer.directory.iterdir()] == [HEADER + b"second\n"]
