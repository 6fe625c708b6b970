"""Odd paths, values and secrets, all the way through the real program."""

import json

from standins.site import Site

VALUES = ["../../outside", "$(touch made); `touch made` *", "--help", "значение 值"]
SECRETS = {"MY_TOKEN": "sesame-open-1", "OTHER_TOKEN": "sesame-open-2"}
REPRO = """
    import os, sys
    import torch

    assert sys.argv[1:] == [os.environ["BISECT_VALUE"]] and "OTHER_TOKEN" not in os.environ
    if sys.argv[1] == "--help":
        raise RuntimeError(f"https://ada:sesame-open-3@host refused {os.environ['MY_TOKEN']}")
"""


def test_values_stay_values_and_secrets_stay_out_under_a_path_in_other_scripts(tmp_path):
    with Site(tmp_path / "мой 项目") as site:
        site.release("2.8.0")
        site.write("мой repro.py", REPRO)
        repro = {
            "command": """sh -c 'python "мой repro.py" {value}'""",
            "axes": {"value": VALUES},
            "pass_env": "MY_TOKEN",
        }
        site.write("matrix.yaml", json.dumps({"repros": {"odd": repro}}))
        results = site.json("run", code=1, env=SECRETS)["results"]
        page = site.here("show", "--format", "html")

    assert [(each["cell"]["value"], each["status"]) for each in results] == [
        (value, "fail" if value == "--help" else "pass") for value in VALUES
    ]
    assert results[2]["signature"]["message"] == "https://****@host refused ****"
    assert not [*tmp_path.rglob("made"), *tmp_path.rglob("outside")]
    kept = [path.read_bytes() for path in site.home.rglob("*") if path.is_file()]
    assert any(b"refused" in data for data in kept)
    assert not any(b"sesame" in data for data in [*kept, page.encode()])
