-- A store of format 1. Every later release must open it, so never change this file.
BEGIN TRANSACTION;
CREATE TABLE counts (queue TEXT, state TEXT, jobs INTEGER, PRIMARY KEY (queue, state)) WITHOUT ROWID;
INSERT INTO "counts" VALUES('sms','completed',1);
INSERT INTO "counts" VALUES('sms','delayed',1);
INSERT INTO "counts" VALUES('sms','failed',1);
INSERT INTO "counts" VALUES('sms','running',0);
INSERT INTO "counts" VALUES('sms','waiting',1);
CREATE TABLE events (number INTEGER PRIMARY KEY, queue TEXT NOT NULL, events TEXT NOT NULL);
CREATE TABLE jobs (
    seq INTEGER PRIMARY KEY, queue TEXT NOT NULL, id TEXT NOT NULL, type TEXT NOT NULL,
    state TEXT NOT NULL, priority INTEGER NOT NULL, due INTEGER NOT NULL, token TEXT NOT NULL,
    attempts INTEGER NOT NULL, meta TEXT, UNIQUE (queue, id)
);
INSERT INTO "jobs" VALUES(1,'sms','done','notify','completed',0,1799105490809,'1a2e30b2f765deba5edc3c6ecc4.',1,'{"format":1,"limit":3,"progress":[1,1,"sent"],"value":"{\"sent\":{\"$bytes\":\"/w==\"}}"}');
INSERT INTO "jobs" VALUES(2,'sms','failed%20%C3%A9','notify','failed',0,1799105490812,'1a2e30b2f789314e404543ad84e.',1,'{"format":1,"limit":3,"errors":["no such number"]}');
INSERT INTO "jobs" VALUES(3,'sms','later','notify','delayed',5,10799105490813,'1a2e30b2f7c9e56ebe00622933f',0,'{"format":1,"limit":3}');
INSERT INTO "jobs" VALUES(4,'sms','waiting','notify','waiting',0,0,'1a2e30b2f7c52c58a08ba791fa8',0,'{"format":1,"limit":3}');
CREATE TABLE paused (queue TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE payloads (seq INTEGER PRIMARY KEY, data TEXT);
INSERT INTO "payloads" VALUES(1,'{"to":1}');
INSERT INTO "payloads" VALUES(2,'{"to":1}');
INSERT INTO "payloads" VALUES(3,'null');
INSERT INTO "payloads" VALUES(4,'{"to":[1,null]}');
CREATE INDEX by_state ON jobs (queue, state, due);
CREATE INDEX waiting ON jobs (queue, type, priority DESC) WHERE state = 'waiting';
CREATE TRIGGER added AFTER INSERT ON jobs BEGIN
    INSERT INTO counts VALUES (new.queue, new.state, 1) ON CONFLICT DO UPDATE SET jobs = jobs + 1;
END;
CREATE TRIGGER moved AFTER UPDATE OF state ON jobs WHEN old.state != new.state BEGIN
    UPDATE counts SET jobs = jobs - 1 WHERE queue = old.queue AND state = old.state;
    INSERT INTO counts VALUES (new.queue, new.state, 1) ON CONFLICT DO UPDATE SET jobs = jobs + 1;
END;
CREATE TRIGGER removed AFTER DELETE ON jobs BEGIN
    UPDATE counts SET jobs = jobs - 1 WHERE queue = old.queue AND state = old.state;
    DELETE FROM payloads WHERE seq = old.seq;
END;
COMMIT;
PRAGMA application_id = 1634630007;
PRAGMA user_version = 1;
