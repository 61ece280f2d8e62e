"""Folders of unusual kinds, and the list of ignored files that are sent."""

import os
from pathlib import Path

import pytest
from support.copies import Pair, commit, contents, git, write

from actp.errors import ActpError


@pytest.fixture
def pair(tmp_path):
    return Pair(tmp_path).init({"src/a.txt": "a\n", ".gitignore": "*.log\n"})


def test_a_folder_outlasts_the_renaming_of_its_only_file(pair, monkeypatch):
    """A shell or an agent that worked in it would be left in a deleted folder."""
    pair.sync()
    monkeypatch.chdir(pair.here / "src")
    (pair.there / "src/a.txt").rename(pair.there / "src/b.txt")
    pair.sync()
    assert os.listdir() == ["b.txt"]


def test_commits_of_a_repository_that_the_agent_began_are_named_and_come_later(tmp_path):
    pair = Pair(tmp_path)
    pair.sync()
    git(pair.there, "init", "-qb", "main")
    made = commit(pair.there, {"a": "1\n"})
    assert "git init" in pair.sync().left_out[".git"]
    git(pair.here, "init", "-qb", "main")
    assert pair.sync().fast_forwarded == made
    assert git(pair.here, "status", "--short") == ""


@pytest.mark.parametrize("agents, users", [("new", "new/file"), ("new/file", "new")])
def test_waiting_work_that_a_file_or_folder_displaces_is_saved(pair, agents, users):
    pair.sync()
    write(pair.there, {agents: "the agent's"})
    git(pair.here, "switch", "-qc", "other")
    pair.push()
    write(pair.here, {users: "the user's"})
    (conflict,) = pair.call("take").conflicts
    assert Path(conflict.saved).read_text() == "the agent's"


def test_a_folder_with_gits_data_under_another_name_is_refused(tmp_path):
    pair = Pair(tmp_path)
    git(pair.here, "init", "-q", "--separate-git-dir", ".bare")
    with pytest.raises(ActpError, match="Git's own data"):
        pair.sync()


def test_the_first_copy_in_the_middle_of_a_merge(pair):
    git(pair.here, "switch", "-qc", "other")
    commit(pair.here, {"src/a.txt": "other\n"})
    git(pair.here, "switch", "-q", "main")
    commit(pair.here, {"src/a.txt": "main\n"})
    git(pair.here, "merge", "other", check=False)
    pair.sync()
    assert "<<<<<<<" in contents(pair.there)["src/a.txt"]
    write(pair.there, {"src/a.txt": "both\n"})
    assert pair.sync().changed == ["src/a.txt"]
    assert git(pair.here, "status", "--short") == "UU src/a.txt"


@pytest.mark.parametrize(
    "text", ["\ufefflogs/a.log\r\n", "./logs/a.log", "logs\\a.log", "logs/*\n!logs/b.log"]
)
def test_the_list_as_people_write_it(pair, text):
    write(pair.here, {"logs/a.log": "a", "logs/b.log": "b", ".actpinclude": text})
    pair.sync()
    assert [name for name in contents(pair.there) if ".log" in name] == ["logs/a.log"]


def test_a_list_of_exceptions_alone_sends_nothing(pair):
    write(pair.here, {"a.log": "a", ".actpinclude": "!b.log"})
    pair.sync()
    assert not (pair.there / "a.log").exists()


@pytest.mark.parametrize(
    "text, words", [("a.log".encode("utf-16"), "Save it as UTF-8"), ("a.log\n../b", "Line 2")]
)
def test_a_list_that_cannot_be_read_is_refused(pair, text, words):
    write(pair.here, {".actpinclude": text})
    with pytest.raises(ActpError, match=words):
        pair.sync()
