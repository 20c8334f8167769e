"""The Linux back end: /proc, cgroups and the calls that only Linux has."""
