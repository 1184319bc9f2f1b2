-- A row in every table of the schema at migration 0060.
INSERT INTO frames (checksum, name, path, night, field, filter, observed_at, mjd, ccds, header, state)
VALUES (encode(sha256('raw'), 'hex'), 'é.fits', 'raw/2026-12-25/é.fits', '2026-12-25', '100', 'R', '2026-12-26 03:00Z',
        61400.125, '{0}', '{"OBJECT": "it''s"}', 'done');
INSERT INTO frame_ccds (frame_id, ccd, state, ra, "dec", radius_deg) VALUES (1, 0, 'done', 10, 20, 0.5);
INSERT INTO jobs (kind, target_id, state) VALUES ('frame', 1, 'done');
INSERT INTO step_timings VALUES (1, 0, '2026-12-25', 0, 'read', 0.5, 0.25);
INSERT INTO queue_items (queue, key, payload) VALUES ('site', 1, '\x00ff');
INSERT INTO calibrations (kind, ccd, path) VALUES ('bias', 0, 'calibrations/bias.fits');
INSERT INTO reference_images (filter, path, ra, "dec", radius_deg, corners)
VALUES ('R', 'references/100.fits', 10, 20, 0.5, '{{9.7, 19.7}, {10.3, 19.7}, {10.3, 20.3}, {9.7, 20.3}}');
INSERT INTO subtractions (frame_id, ccd, night, mjd, reference_id, n_candidates, n_real)
VALUES (1, 0, '2026-12-25', 61400.125, 1, 1, 1);
INSERT INTO objects (name, ra, "dec") VALUES ('SKY26aaaaaaa', 10, 20);
INSERT INTO candidates (subtraction_id, frame_id, ccd, night, mjd, x, y, ra, "dec", flux, flux_err, snr, real_bogus,
                        is_real, verdict, context, object_id)
VALUES (1, 1, 0, '2026-12-25', 61400.125, 1.5, 2.5, 10, 20, 900, 100, 9, 0.9, true, 'hosted', '{"z": 0.1}', 1);
CREATE TABLE cutouts_20261225 PARTITION OF cutouts FOR VALUES IN ('2026-12-25');
INSERT INTO cutouts VALUES ('2026-12-25', 1, 1, '\x0000803f0000004000004040');
INSERT INTO marks (candidate_id, label, author, comment) VALUES (1, 'real', 'ann', E'two\nlines');
INSERT INTO alarms VALUES ('backlog', 'A job has waited', '2026-12-26 04:00Z', NULL);
INSERT INTO night_closings (night, fingerprint, ok, steps) VALUES ('2026-12-24', '', true, '[]');
INSERT INTO planned_exposures (camera, kind, planned_at, night, expires_at)
VALUES ('', 'bias', '2026-12-26 01:00Z', '2026-12-25', '2026-12-26 20:00Z');
INSERT INTO excluded_frames VALUES (1);
INSERT INTO ensemble_rules (name, author, sql)
VALUES ('mine', 'ann', 'SELECT field AS group_key, id AS input_id FROM exposures');
INSERT INTO input_sets (digest, inputs) VALUES ('\x01', '{1}');
INSERT INTO ensembles (rule_id, pipeline, camera, group_key, version, set_id, digest, expected_inputs,
                       representative_id, state)
SELECT 7, 'stack', '', '100', version, 1, '\x01', 1, 1, 'done' FROM generate_series(1, 2) version;
INSERT INTO ensemble_links VALUES (2, 1);
INSERT INTO alerts VALUES (1, 1, 0, 'SKY26aaaaaaa', 2461400.625, 10, 20, 'Obj');
INSERT INTO broker_alerts (survey, candid, object_id, jd, ra, "dec", band, programid, body)
VALUES ('ztf', 5, 'ZTF26aaaaaaa', 2461400.625, 10, 20, 'r', 1, '\x93808080');
INSERT INTO broker_objects VALUES ('ztf', 'ZTF26aaaaaaa', 10, 20, 2461400.625, 2461400.625, 1, 1, '\x90', '\x90');
INSERT INTO broker_cutouts VALUES (1, '\x01', '\x02', NULL);
INSERT INTO broker_enrichments VALUES (1, '{"mine": 0.5}', '{"rock": false}');
INSERT INTO broker_passes VALUES (1, 1, 'bright', 1, '{1}', '{}');
INSERT INTO broker_failures (step, name, fingerprint, reason, detail) VALUES ('ingest', '', '\x01', 'bad', 'cut short');
INSERT INTO broker_counts VALUES ('worker', 'ingest', 'alerts', 'ok', '', 1);
INSERT INTO broker_streams VALUES ('ztf', '2026-12-25');
INSERT INTO filter_owners VALUES ('ann');
INSERT INTO filters (name, survey, owner, active_version) VALUES ('bright', 'ztf', 'ann', 1);
INSERT INTO filter_versions VALUES (1, 1, 'boom', '[{"$match": {}}]');
INSERT INTO stage_writes (survey, object_id, candid, jd, programid, stage, level, number, written)
VALUES ('ztf', 'ZTF26aaaaaaa', 5, 2461400.625, 1, 'mine', 'camera', 0, '{"CA.Colour": [0.5, 1]}');
INSERT INTO external_alerts VALUES ('gcn', 'GRB 1', 2461400.5, 10, 20, 60, '{}');
INSERT INTO web_tokens VALUES ('ann', '\x01', 'scanner', '{1}');
INSERT INTO alert_marks (alert_id, label, author) VALUES (1, 'follow_up', 'ann');
