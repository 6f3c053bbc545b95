"""The real Hub client, with a small published model."""

import os
import subprocess
import sys

from tests.runtime.published import SMOLLM
from tritwise.checkpoints import open_checkpoint


def test_a_download_works_offline(tmp_path):
    checkpoint = open_checkpoint(f"{SMOLLM}@main")
    assert checkpoint.config.layers == 30 and (checkpoint.folder / "tokenizer.json").is_file()
    script = (
        "from tritwise.checkpoints import open_checkpoint; print(open_checkpoint('smollm2-135m').path.name)"
    )
    for without_receipt in ({}, {"HF_ASSETS_CACHE": str(tmp_path)}):
        environment = os.environ | {"HF_HUB_OFFLINE": "1"} | without_receipt
        found = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        assert found.strip() == checkpoint.path.name
