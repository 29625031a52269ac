"""Runs uv to fill a folder with the distributions that some requirements need and the environment lacks."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from batchyard.errors import SetupError
from batchyard.packages import environment, indexes
from batchyard.packages.environment import InstalledDistribution
from batchyard.system.process_tree import die_with_parent

_ONLY_IF_NAMED = "torchvision"
"""timm requires this, but runs without it. A build that does not match torch's breaks transformers."""
_CANNOT_REPLACE = "which packages cannot replace"


def install_into(
    folder: Path,
    requirements: Sequence[str],
    installed: Mapping[str, InstalledDistribution],
    variables: Mapping[str, str],
) -> None:
    """Install into an empty folder, or raise a SetupError with the reason.

    uv looks only in its target for what is already installed. So the target gets the metadata of each
    `installed` distribution while uv runs, and constraints hold those to their versions.
    """
    named = {canonicalize_name(each.name): each for each in map(Requirement, requirements)}
    if replaced := [installed[name] for name, each in named.items() if each.url and name in installed]:
        raise SetupError(_already_has(replaced))
    placeholders = {each.write_metadata(folder): each for each in installed.values()}
    lists = {
        "requirements": requirements,
        "constraints": [f"{each.name}=={each.version}" for each in installed.values()],
        "excludes": [] if _ONLY_IF_NAMED in named.keys() | installed.keys() else [_ONLY_IF_NAMED],
    }
    if failure := _run_uv(folder, lists, variables):
        held = [each for each in installed.values() if f" {each.name}=={each.version}" in failure]
        raise SetupError(f"{_already_has(held)}. {failure}" if held else failure)
    # A dependency on a URL, or an override in uv's variables, can get past the constraints.
    if replaced := [each for path, each in placeholders.items() if _is_replaced(path)]:
        raise SetupError(_already_has(replaced))
    for path in placeholders:
        shutil.rmtree(path)
    for origin in folder.glob("*.dist-info/direct_url.json"):
        origin.unlink()  # It has the URL's query, which may hold a token.
    if clashes := environment.clashing_modules(folder):
        raise SetupError(f"the environment already has the module {', '.join(clashes)}, {_CANNOT_REPLACE}")
    if (folder / _ONLY_IF_NAMED).exists():
        _check_torchvision(folder)


def _is_replaced(placeholder: Path) -> bool:
    """Return whether uv has removed a placeholder, or has installed the real distribution over it."""
    return not placeholder.exists() or (placeholder / "RECORD").exists()


def _already_has(distributions: Sequence[InstalledDistribution]) -> str:
    listed = ", ".join(f"{each.name} {each.version}" for each in distributions)
    return f"the environment has {listed}, {_CANNOT_REPLACE}"


def _run_uv(folder: Path, lists: Mapping[str, Sequence[str]], variables: Mapping[str, str]) -> str | None:
    """Run `uv pip install` with a file for each of the options in `lists`. Return why it failed, if so."""
    import uv  # Only a pool with packages needs it, and the bundle of the GPU check has no room for it.

    cache = folder / ".uv-cache"  # On the same disk, uv can link the files and need not copy them.
    command = [uv.find_uv_bin(), "pip", "install", "--no-config", "--quiet", "--color=never"]
    command += [f"--python={sys.executable}", f"--target={folder}", f"--cache-dir={cache}"]
    command += ["--link-mode=hardlink", *(["--no-index"] if indexes.is_disabled(variables) else [])]
    # These are files, and private ones, because a URL may hold a password.
    with tempfile.TemporaryDirectory() as scratch:
        for option, lines in lists.items():
            if lines:
                (file := Path(scratch, f"{option}.txt")).write_text("\n".join(lines), encoding="utf-8")
                command.append(f"--{option}={file.as_uri()}")  # uv would split a path at its spaces.
        ended = _run(command, {**indexes.with_uv_names(variables), "UV_NO_WRAP": "1"})
    shutil.rmtree(cache, ignore_errors=True)
    if not ended.returncode:
        return None
    output = indexes.redact(ended.stdout, [*indexes.locations(variables), *lists["requirements"]])
    return _reason(output) or f"uv ended with status {ended.returncode}"


def _reason(output: str) -> str:
    """Return uv's error in one line, which stays the same from one attempt to the next."""
    text = output[max(output.find("error: "), 0) :]
    text = re.sub(r"^error: (No solution found when resolving dependencies\s+cause: )?", "", text)
    text = re.sub(r"(?<= retries) in [\d.]+m?s", "", text)
    # A status has room for a few lines. The last of a failed build's log is the one that names the cause.
    text = re.sub(r"(?s)\[std(?:out|err)\].*\n\s*(\S[^\n]*)\s+hint: .*", r"\1", text)
    return " ".join(re.sub(r"\s+cause: ", ": ", text).split())


def _check_torchvision(folder: Path) -> None:
    """Import torchvision in another process. Its metadata does not say which build of torch it is for."""
    code = "import sys; sys.path.append(sys.argv[1]); import torchvision"
    if (ended := _run([sys.executable, "-BPc", code, str(folder)], None)).returncode:
        cause = ended.stdout.strip().rpartition("\n")[2]
        raise SetupError(
            f"this torchvision does not work with the environment's torch ({cause}): "
            "set UV_TORCH_BACKEND to torch's build, such as cpu, in the pool's env"
        )


def _run(command: Sequence[str], variables: Mapping[str, str] | None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        preexec_fn=die_with_parent,  # Otherwise it could write on after our lock had been released.
    )
