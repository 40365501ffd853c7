"""fewbits with its `torch` extra installs into the environment that serves the model."""

from importlib.metadata import version

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.programs.floors import EXTRAS, PROJECT

OURS = {
    each.name: each.specifier
    for each in map(Requirement, [*PROJECT["dependencies"], *EXTRAS["torch"], *EXTRAS["circle"]])
}
#: From their wheels' metadata: the version of each of our dependencies that they pin, or the newest that they allow.
SERVERS = {
    "vllm 0.33": {"compressed-tensors": "0.17.0", "numba": "0.65.0", "torch": "2.14.0", "transformers": "5.20.2"},
    "vllm 0.36": {"compressed-tensors": "0.20.1", "numba": "0.65.0", "torch": "2.14.0", "transformers": "5.27.1"},
    "sglang 1.0.1": {
        "compressed-tensors": "0.18.0",
        "numba": "0.65.1",
        "sentencepiece": "0.2.1",
        "tokenizers": "0.23.2",
        "torch": "2.15.0",
        "transformers": "5.19.0",
    },
}


@pytest.mark.parametrize("server", SERVERS)
def test_our_ranges_take_in_what_a_server_pins(server):
    assert [name for name, pinned in SERVERS[server].items() if pinned not in OURS[name]] == []


@pytest.mark.parametrize("name", ["datasets", "numba", "tico", "transformers"])
def test_a_library_whose_internals_we_use_is_capped_at_the_tested_release(name):
    tested = Version(version(name))
    assert tested in OURS[name] and f"{tested.major}.{tested.minor + 1}" not in OURS[name]
