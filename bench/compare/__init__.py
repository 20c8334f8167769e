"""rollout beside its peers, and beside the limit that bare env loops set."""
