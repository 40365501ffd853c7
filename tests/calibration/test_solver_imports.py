"""The solver and the score's arithmetic serve any engine."""

from tests.support import output_of


def test_they_import_nothing_of_transformers():
    program = "import sys, fewbits._calibration.graph_loop, fewbits._calibration.smoothing, fewbits._engines.scoring"
    program += "; print([name for name in sys.modules if 'transformers' in name.split('.')])"
    assert output_of(program).strip() == "[]"
