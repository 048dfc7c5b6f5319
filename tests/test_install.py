"""The package as users get it, outside the checkout."""

import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
import uv

from k3_kernels import cpu_runtime
from tests.checkpoints import WIDE
from tests.hosts.process import Child, host_python
from tests.reference_data import ROOT

pytestmark = pytest.mark.vllm


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        call("git", *arguments, cwd=folder)
    return folder


def install_beside_vllm(folder, requirement):
    """A new environment that borrows vLLM's packages, but not its copy of the plugin."""
    where = "import sysconfig; print(sysconfig.get_path('purelib'))"
    call(host_python("vllm"), "-m", "venv", "--without-pip", folder)
    python = folder / "bin" / "python"
    call(uv.find_uv_bin(), "pip", "install", "--python", python, "--no-deps", requirement)
    borrowed = call(host_python("vllm"), "-c", where)
    (folder / call(python, "-c", where) / "vllm.pth").write_text(borrowed)
    assert call(python, "-c", "import k3_plugin; print(k3_plugin.__file__)", cwd=folder).startswith(
        str(folder)
    )
    return python


def run_example(python, folder):
    example = shutil.copy(ROOT / "examples" / "offline_vllm.py", folder)
    with Child(
        [python, example, shutil.copytree(WIDE, folder / "model")], {"PYTHONPATH": ""}
    ) as child:
        assert child.process.wait(600) == 0, child.log
        assert "cold: 0 of 200 prompt tokens" in child.log
        assert "warm: 192 of 200 prompt tokens" in child.log
        return child.log


def build_wheel(repository, folder, *options):
    """Builds a source distribution, and a wheel from that."""
    build = [uv.find_uv_bin(), "build", "--python", sys.executable, "--out-dir", folder]
    call(*build, *options, repository)
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.mark.exhaustive
def test_the_source_distribution_and_its_wheel_are_whole(repository, tmp_path):
    """The wheel takes the C++ library that is already installed, as compiling takes a minute."""
    library = cpu_runtime._library()._name
    wheel = build_wheel(repository, tmp_path, "-C", f"cmake.define.K3_LIBRARY={library}")

    with tarfile.open(*tmp_path.glob("*.tar.gz")) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    sources = set(call("git", "ls-files", "kernels/csrc", cwd=repository).splitlines())
    assert "kernels/csrc/CMakeLists.txt" in sources
    assert sources <= packed

    assert "k3_plugin/cli/reporting/page.html" in zipfile.ZipFile(wheel).namelist()
    # A top-level `kernels` would shadow Hugging Face's package, which SGLang imports.
    packages = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in packages if "-" not in name} == {
        "k3_kernels",
        "k3_plugin",
        "k3_sglang",
        "k3_vllm",
    }
    python = install_beside_vllm(tmp_path / "venv", wheel)
    code = "from k3_kernels.cpu_runtime import _library; print(_library()._name)"
    assert call(python, "-c", code, cwd=tmp_path).startswith(str(tmp_path / "venv"))


@pytest.mark.exhaustive
def test_from_a_wheel_compiled_from_the_source_distribution(repository, tmp_path):
    python = install_beside_vllm(tmp_path / "venv", build_wheel(repository, tmp_path))
    assert "with kernels: cpu (" in run_example(python, tmp_path)


@pytest.mark.exhaustive
def test_from_a_git_url_with_no_compiler(repository, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    python = install_beside_vllm(tmp_path / "venv", f"git+file://{repository}")
    assert "kernels: reference (plain torch). These are slow" in run_example(python, tmp_path)
