"""The flags that commands share, for plugins' commands too."""

from qcore.cli.arguments import add_data_arguments, add_job_arguments, add_labels_argument, data_settings, job_settings

__all__ = ["add_data_arguments", "add_job_arguments", "add_labels_argument", "data_settings", "job_settings"]
