"""Reports, and the ways to show them. Nothing here touches a tensor."""

from fewbits._report.comparison import Comparison, check_comparison_destination, load_either
from fewbits._report.report import Report, check_destination
from fewbits._report.rows import Row, error_figures, finite_or_none, full_label, label, quality

__all__ = [
    "Comparison",
    "Report",
    "Row",
    "check_comparison_destination",
    "check_destination",
    "error_figures",
    "finite_or_none",
    "full_label",
    "label",
    "load_either",
    "quality",
]
