-- A version that lasts for ever is not the last if some of its parts failed: new inputs give it another try.

-- Whether a new version was asked for. Only then does it replace references that were meant to last.
ALTER TABLE ensembles ADD COLUMN forced boolean NOT NULL DEFAULT true;
ALTER TABLE ensembles ALTER COLUMN forced SET DEFAULT false;

CREATE OR REPLACE FUNCTION decide_groups(rule ensemble_rules, force boolean, only_groups text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM ensemble_work_groups WHERE rule_id = rule.id;
    INSERT INTO ensemble_work_groups
    WITH ranked AS (
        SELECT *, row_number() OVER (PARTITION BY camera, group_key ORDER BY rank, observed_at, input_id) AS place
        FROM ensemble_work_inputs
        WHERE rule_id = rule.id AND (only_groups IS NULL OR group_key = ANY (only_groups))
    ), groups AS (
        SELECT camera, group_key, array_agg(input_id ORDER BY input_id) AS inputs, count(*) AS size,
               min(input_id) FILTER (WHERE place = 1) AS representative_id, max(observed_at) AS observed_until
        FROM ranked WHERE rule.max_inputs IS NULL OR place <= rule.max_inputs
        GROUP BY camera, group_key
    )
    SELECT rule.id, p.pipeline, g.camera, g.group_key, g.inputs, hash.digest, g.representative_id, g.observed_until,
           CASE verdict.outcome WHEN 'new' THEN coalesce(latest.version, 0) + 1 ELSE latest.version END,
           verdict.outcome, CASE WHEN verdict.outcome IN ('exists', 'not due') THEN latest.id END
    FROM groups g
    JOIN ensemble_rule_pipelines p ON p.rule_id = rule.id
    CROSS JOIN LATERAL (SELECT sha256(array_send(g.inputs)) AS digest) hash
    LEFT JOIN LATERAL (
        SELECT * FROM ensembles e
        WHERE (e.rule_id, e.pipeline, e.camera, e.group_key) = (rule.id, p.pipeline, g.camera, g.group_key)
        ORDER BY version DESC LIMIT 1
    ) latest ON true
    CROSS JOIN LATERAL (SELECT CASE
        WHEN g.size < rule.min_inputs THEN 'too few inputs'
        WHEN latest.digest = hash.digest AND (NOT force OR latest.state IN ('waiting', 'queued', 'running'))
            THEN 'exists'
        WHEN force OR latest.id IS NULL OR latest.state = 'failed' OR rule.every_days = 0 THEN 'new'
        WHEN latest.state = 'partial' AND rule.every_days = 'infinity' THEN 'new'
        -- A version ages by the clock or by its inputs' dates. One made from a handful is outgrown sooner.
        WHEN extract(epoch FROM greatest(now() - latest.created_at, g.observed_until - latest.observed_until))
             >= rule.every_days * 86400 THEN 'new'
        WHEN g.size >= 2 * latest.expected_inputs AND rule.every_days < 'infinity' THEN 'new'
        ELSE 'not due' END AS outcome) verdict;
END $$;
