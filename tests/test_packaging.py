import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).parent.parent
# The editable install's finder would otherwise come before PYTHONPATH.
CHECK_FROM_PATH = """
import sys
sys.meta_path = [finder for finder in sys.meta_path if "luce" not in type(finder).__module__]
import luce.cli.main
print(luce.cli.main.__file__)
sys.exit(luce.cli.main.main(["check"]))
"""


def test_the_wheel_has_every_file_and_works_outside_the_checkout(tmp_path):
    script = "import sys, scikit_build_core.build as backend; backend.build_wheel(sys.argv[1])"
    subprocess.run([sys.executable, "-P", "-c", script, tmp_path], cwd=CHECKOUT, check=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        packed = set(archive.namelist())
    walk = os.walk(CHECKOUT / "src", followlinks=True)
    files = [Path(folder, name) for folder, _, names in walk if "__pycache__" not in folder for name in names]
    expected = {path.relative_to(CHECKOUT / "src").as_posix() for path in files}
    assert {"luce/build/builder.py", "luce/conf/hardware/h100.yaml", "luce/codegen/templates/common/luce.h"} <= expected
    assert expected <= packed

    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output([sys.executable, "-c", CHECK_FROM_PATH], cwd=tmp_path, env=environment, text=True)
    assert output.startswith(str(tmp_path / "site"))


def test_the_lock_names_only_pypi_and_leaves_torch_to_its_extra():
    packages = tomllib.loads((CHECKOUT / "uv.lock").read_text(encoding="utf-8"))["package"]
    others = [package for package in packages if package["name"] != "luce"]
    assert {package["source"]["registry"] for package in others} == {"https://pypi.org/simple"}
    export = [sys.executable, "-m", "uv", "export", "--frozen", "--no-hashes"]
    assert "\ntorch==" not in subprocess.check_output(export, cwd=CHECKOUT, text=True)
