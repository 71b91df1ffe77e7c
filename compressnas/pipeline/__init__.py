"""The public functions, and the stages between them: load, profile, score, select, recover, verify, ship."""
