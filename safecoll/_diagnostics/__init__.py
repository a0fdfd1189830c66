"""Checks that run only when a setting asks for them. Nothing else imports these."""
