-- Format 5. A column marked "blob" holds a digest in blobs. Scores are in the task's own units.

CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);  -- values are JSON

CREATE TABLE blobs (digest TEXT PRIMARY KEY, data BLOB NOT NULL);  -- zstd; text is UTF-8, the rest msgpack

CREATE TABLE calls (
    key TEXT PRIMARY KEY,
    step INTEGER NOT NULL,
    operation TEXT NOT NULL,  -- generate, or one of the method's, such as distill
    candidate TEXT,
    prompt TEXT NOT NULL,  -- blob: as sent, with its chat template
    reply TEXT NOT NULL,  -- blob
    prompt_tokens INTEGER NOT NULL,
    cached_tokens INTEGER,  -- the part of the prompt that the server did not recompute, if reported
    reply_tokens INTEGER NOT NULL,
    finish TEXT NOT NULL,  -- stop, length, or error: the request failed, and its reply is the cause
    started REAL NOT NULL,  -- Unix time
    ended REAL NOT NULL
);
CREATE INDEX calls_by_candidate ON calls (candidate);

CREATE TABLE parents (
    step INTEGER,
    slot INTEGER,  -- its index within the step
    id TEXT NOT NULL,  -- a candidate's id, or seed-N
    score REAL,  -- NULL if it failed
    code TEXT NOT NULL,  -- blob
    PRIMARY KEY (step, slot)
);

CREATE TABLE statements (  -- the task statement in a parent's prompt, if it varies by parent
    step INTEGER,
    slot INTEGER,
    text TEXT NOT NULL,  -- blob
    PRIMARY KEY (step, slot)
);

CREATE TABLE givens (  -- the construction that a parent's children received, on TTT-Discover's built-in tasks
    step INTEGER,
    slot INTEGER,
    construction TEXT NOT NULL,  -- blob
    PRIMARY KEY (step, slot)
);

CREATE TABLE assessments (  -- the metrics and feedback that an evaluator returned with a score
    candidate TEXT PRIMARY KEY,  -- or a seed
    metrics TEXT NOT NULL,  -- JSON
    feedback TEXT  -- blob
);

CREATE TABLE private_metrics (  -- the "private" dict of an evaluator's metrics, which the model never sees
    candidate TEXT PRIMARY KEY,  -- or a seed
    metrics TEXT NOT NULL  -- JSON
);

CREATE TABLE holdouts (  -- held-out evaluations of the seed and of each best, which the model never sees
    candidate TEXT PRIMARY KEY,  -- or a seed
    score REAL,  -- NULL if the evaluation failed
    error TEXT NOT NULL,
    metrics TEXT NOT NULL,  -- JSON
    draws TEXT NOT NULL  -- JSON: for a noisy task, the scores on fresh seeds, whose mean is score
);

CREATE TABLE candidates (
    id TEXT PRIMARY KEY,  -- STEP-POSITION
    step INTEGER NOT NULL,
    position INTEGER NOT NULL,
    parent_slot INTEGER NOT NULL,
    parent TEXT NOT NULL,
    parent_score REAL,
    branch TEXT NOT NULL,  -- direct or guided
    strategy TEXT,  -- NULL when direct, or guided by Propose
    score REAL,  -- NULL if invalid
    improved INTEGER NOT NULL,  -- its score is better than its parent's
    error TEXT,  -- the cause in one line
    seconds REAL NOT NULL,  -- the program's own running time
    code TEXT NOT NULL,  -- blob
    construction TEXT,  -- blob: stored if the archive admitted it, or it was the best so far
    direction TEXT,  -- blob
    detail TEXT,  -- blob: the location of the failure
    output TEXT  -- blob: the tail of its standard output
);
CREATE INDEX candidates_by_step ON candidates (step, position);
CREATE INDEX candidates_by_parent ON candidates (parent);

CREATE TABLE steps (  -- finished steps
    step INTEGER PRIMARY KEY,
    best TEXT,  -- the best so far: a candidate, or the seed, which meta holds
    best_score REAL,
    archive_size INTEGER NOT NULL,
    archive_digest TEXT NOT NULL,  -- of the archived ids and scores, in order
    seconds REAL NOT NULL
);

CREATE TABLE best_draws (  -- only for noisy scores. Step -1 holds the seed's draws
    step INTEGER PRIMARY KEY,
    scores TEXT NOT NULL  -- JSON: the best's scores on fresh seeds, whose mean is best_score
);

CREATE TABLE training (  -- RL updates
    step INTEGER PRIMARY KEY,
    started REAL NOT NULL,
    ended REAL NOT NULL,
    lengths TEXT NOT NULL,  -- JSON: the token count of each training sequence
    lora INTEGER NOT NULL,
    reference_passes INTEGER NOT NULL  -- additional forward passes over those sequences
);

CREATE TABLE training_metrics (  -- RL updates on TTT-Discover. Log-probabilities are in nats, over sampled tokens
    step INTEGER PRIMARY KEY,
    loss REAL NOT NULL,  -- the importance-sampling loss, summed over tokens
    kl REAL NOT NULL,  -- the mean of the sampler's log-probability minus the base model's
    grad_norm REAL,  -- NULL if the back end does not report it
    logprob_gap REAL NOT NULL,  -- the mean absolute difference between the sampler's and the trainer's
    shared_lengths TEXT NOT NULL,  -- JSON: for each sequence, the prompt tokens that were computed for another sequence
    unscored_lengths TEXT NOT NULL  -- JSON: for each sequence, the prompt tokens that skipped the output layer
);

CREATE TABLE guideline_updates (  -- step -1 holds an inherited memory, here and below
    step INTEGER PRIMARY KEY,
    guidelines TEXT NOT NULL  -- JSON: the whole memory, [{text, count, created, affirmed}], by rank
);

CREATE TABLE strategy_updates (step INTEGER PRIMARY KEY, waiting TEXT NOT NULL);  -- JSON: unassigned note ids

CREATE TABLE strategies (  -- one row each time that an entry is rewritten
    id TEXT,
    step INTEGER,
    label TEXT NOT NULL,
    summary TEXT NOT NULL,
    entry TEXT NOT NULL,  -- empty once the strategy has been merged into another
    notes TEXT NOT NULL,  -- JSON: note ids
    PRIMARY KEY (id, step)
);

CREATE TABLE notes (
    id TEXT PRIMARY KEY,
    candidate TEXT NOT NULL,  -- its case; prefixed "inherited:" if that is in another run
    text TEXT NOT NULL
);

CREATE TABLE method_states (
    step INTEGER PRIMARY KEY,
    text TEXT NOT NULL,  -- the method's state other than guidelines and strategies
    complete INTEGER NOT NULL  -- a method can resume from the memory of this step
);

CREATE TABLE effects (  -- only for a method that tests its entries
    step INTEGER PRIMARY KEY,
    effects TEXT NOT NULL  -- JSON: every entry's estimate after that step, with the fields of ttme.methods.Effect
);

CREATE TABLE incidents (
    step INTEGER,
    -- fallback: a method's request got no usable reply. cut: its input was truncated. rescored: verification corrected
    -- a score. rerun: external interference affected a program. drift: a resumed method did not reach its stored state.
    -- resampled: a reply was interrupted and requested again; detail is the number of lost tokens.
    kind TEXT,
    subject TEXT,
    detail TEXT NOT NULL,
    PRIMARY KEY (step, kind, subject)
);

-- Data for resuming a run. Both tables are pruned as steps finish.
CREATE TABLE checkpoints (step INTEGER PRIMARY KEY, data BLOB NOT NULL);  -- the archive after that step
CREATE TABLE replays (key TEXT PRIMARY KEY, step INTEGER NOT NULL, data BLOB NOT NULL);
CREATE INDEX replays_by_step ON replays (step);
