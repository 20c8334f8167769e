"""Drop-in replacements for other libraries' env runners, each in a module named after its library.

Those run in the caller, and import only their own library. Workers load `lockstep_drivers`,
`lockstep_jobs` and rlgym-learn's `_driver`, `_match` and `_serdes`, which import none of them.
"""
