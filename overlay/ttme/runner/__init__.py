"""The operations behind the commands: a run, a study, a probe, a rerun, a dry run and the machine checks."""
