import runpy

import torch

from ..conftest import ROOT


def test_changing_priors_prints_a_row_per_variant_and_draws_the_scenes(tmp_path, capsys, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    script, picture = runpy.run_path(str(ROOT / "examples" / "changing_priors.py")), tmp_path / "new" / "scenes.png"
    script["main"](["--seeds", "2", "--scenes", "12", "--epochs", "2", "--picture", str(picture)])
    out = capsys.readouterr().out
    assert [row.split("|")[1].strip() for row in out.splitlines() if row.count("±") == 3] == list(script["VARIANTS"])
    assert "synthetic" in out and "how many" in out and "nan" not in out
    assert picture.read_bytes().startswith(b"\x89PNG")
