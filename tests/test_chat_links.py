"""The links that the chat page holds, without a browser."""

from contextlib import closing

from support.chat_socket import visit_chat

from actp.store.archive import ArchiveJournal
from actp.store.journal import encode_record


def test_a_link_from_an_older_journal_is_taken_up(server):
    session = server.connect().new_session()

    def look():
        visit_chat(server, session)
        return [link["id"] for link in server.status()["links"] if link["client"] == "chat page"]

    before = look()
    server.stop()
    with closing(ArchiveJournal(str(server.home / "state/journal.db"))) as journal, journal:
        [link] = [record for record in journal.records() if getattr(record, "door", "") == "chat"]
        link.door = ""
        journal.put_record(link.id, encode_record(link))
    server.start()
    assert look() == before
