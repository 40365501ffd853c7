"""Exports work beside the older transformers and compressed-tensors that servers pin. `make test-floors` has those."""

from importlib.metadata import version

import pytest
import torch
from packaging.version import Version

from fewbits import diff, export
from tests.support.families import save_family
from tests.support.language_models import edited_llama

IS_OLDER = Version(version("transformers")) < Version("5.27")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2"])
def test_a_loader_that_cannot_check_an_export_does_not_refuse_it(tmp_path, family):
    source = save_family(tmp_path / "source", family, torch.bfloat16)
    written = export(source, "int8", tmp_path / "out")
    assert written.loading.is_checked != IS_OLDER and ("cannot check it" in written.loading.detail) == IS_OLDER
    assert all(row["exact"] or row["sqnr"] > 35 for row in diff(source, written.path).rows)


def test_an_incomplete_source_is_still_refused(tmp_path):
    source = edited_llama(tmp_path / "source", lambda weights: weights.pop("model.norm.weight"))
    with pytest.raises(ValueError, match=r"lacks model\.norm"):
        export(source, "int8", tmp_path / "out")
