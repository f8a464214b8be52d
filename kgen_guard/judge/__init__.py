"""The trusted side: sends probes to a candidate's worker, and holds what comes back against the oracle."""
