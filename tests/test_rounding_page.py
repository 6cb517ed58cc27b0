from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_page_shows_the_files_of_its_package():
    page = (ROOT / "docs" / "plugin-rounding.md").read_text(encoding="utf-8")
    for name in ("__init__.py", "rounding.py"):
        assert (ROOT / "examples" / "qcore_round" / "qcore_round" / name).read_text(encoding="utf-8") in page
