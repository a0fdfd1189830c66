"""The setting `replicas_every`: replicated parameters that differ between ranks."""
