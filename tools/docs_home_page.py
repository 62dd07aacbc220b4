"""A hook of MkDocs that makes the README the manual's home page."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, page in [("README.md", "index.md"), *((name, name) for name in ["CHANGELOG.md", "CONTRIBUTING.md"])]:
        files.append(File.generated(config, page, content=(ROOT / source).read_text().replace("](docs/", "](")))
    files.append(File.generated(config, "LICENSE", abs_src_path=str(ROOT / "LICENSE")))
    return files
