"""Checks what users will install: the sdist, the wheel built from it, and an install straight from git.

backends/ and policies/ stand outside dselect/ in a checkout, so the tests can pass while a package is wrong.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INSTALLED_AS = {"dselect": "dselect", "backends": "dselect/backends", "policies": "dselect/policies"}


def run(*command: str | Path, cwd: Path) -> None:
    print("+", *command, flush=True)
    subprocess.run(command, cwd=cwd, check=True)


def expected_files() -> set[str]:
    """Where each tracked source file belongs in a wheel."""
    listing = subprocess.check_output(["git", "ls-files", *INSTALLED_AS], cwd=ROOT, text=True)
    sources = [name.split("/", 1) for name in listing.splitlines() if (ROOT / name).is_file()]
    return {f"{INSTALLED_AS[folder]}/{rest}" for folder, rest in sources}


def check_contents(folder: Path) -> Path:
    [wheel] = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    files = {name for name in names if ".dist-info/" not in name}
    expected = expected_files()
    problems = [f"lacks {name}" for name in sorted(expected - files)]
    problems += [f"has {name}, which is no tracked source file" for name in sorted(files - expected)]
    if not any(name.endswith("/LICENSE") for name in names):
        problems.append("lacks the licence")
    if problems:
        sys.exit("\n".join(f"{wheel} {problem}" for problem in problems))
    print(f"{wheel} holds exactly the {len(files)} source files")
    return wheel


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="dselect-package-") as name:
        scratch = Path(name)
        run(sys.executable, "-m", "build", "--quiet", "--outdir", "built", ROOT, cwd=scratch)
        wheel = check_contents(scratch / "built")

        from_git = f"git+{ROOT.as_uri()}"
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", "git", from_git, cwd=scratch)
        check_contents(scratch / "git")

        run(sys.executable, "-m", "venv", "venv", cwd=scratch)
        run(scratch / "venv/bin/pip", "install", "--quiet", wheel, cwd=scratch)
        run(scratch / "venv/bin/dselect", "demo", cwd=scratch)


if __name__ == "__main__":
    main()
