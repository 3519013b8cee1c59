"""What users do with an experiment or a finished run: train, check, sweep, watch, record, report and deploy."""
