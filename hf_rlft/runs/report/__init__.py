"""A run's results, warning signs, samples and curves, in one HTML file that works offline."""

from hf_rlft.runs.report.page import compare_runs, is_report, write_report

__all__ = ["compare_runs", "is_report", "write_report"]
