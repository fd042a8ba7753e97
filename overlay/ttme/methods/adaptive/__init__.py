"""The arm `ttme-adaptive`, which tests each entry of the memories against the siblings that lack it."""
