import subprocess
import sys

from shapespec import integrations


def test_a_module_of_the_user_s_may_have_any_library_s_name(tmp_path):
    for name in integrations.libraries():
        (tmp_path / f"{name}.py").write_text("")
    (tmp_path / "job.py").write_text(f"import {', '.join(integrations.libraries())}\nprint(1)")
    command = [sys.executable, "-m", "shapespec", "run", "job.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
