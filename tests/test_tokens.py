import hashlib
import re
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from actp.config.settings import Agent, ServerSettings, Workspace
from actp.config.tokens import Token, create_token, load_tokens, revoke_token
from actp.errors import ActpError

COMMENTED = """\
# Tokens of the family.
tokens:
# The old one.
- name: old   # lost?
  hash: sha256:aa
  agents:
  - demo

# Keep this one.
- {name: kept, hash: "sha256:bb"}
# The end.
"""


@pytest.fixture
def settings():
    return ServerSettings(
        agents=[Agent(id="demo", preset="demo")],
        workspaces=[Workspace("site", "/site"), Workspace("blog", "/blog")],
    )


def write(settings, text):
    path = Path(settings.tokens_file)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    return path


def test_only_the_hash_is_stored_and_privately(settings):
    text, token = create_token(settings, "laptop")
    path = Path(settings.tokens_file)
    assert re.fullmatch(r"actp_[a-z2-7]{52}", text)
    assert token.hash == "sha256:" + hashlib.sha256(text.encode()).hexdigest()
    assert load_tokens(settings) == {"laptop": token}
    assert text not in path.read_text()
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, path.parent)] == [0o600, 0o700]


def test_scope_sandbox_user_and_expiry(settings):
    create_token(settings, "all")
    create_token(settings, "site", workspaces=["site"], user="me", lifetime_seconds=60)
    create_token(settings, "open", workspaces=["site"], agents=["demo"], sandbox=False)
    everything, site, opened = load_tokens(settings).values()
    assert [t.sandboxed for t in (everything, site, opened)] == [False, True, False]
    assert (everything.user, site.user) == ("all", "me")
    assert (everything.granted(settings), site.granted(settings)) == (
        settings.workspaces,
        settings.workspaces[:1],
    )
    assert everything.may_use("other") and opened.may_use("demo") and not opened.may_use("other")
    assert not site.expired(time.time()) and site.expired(time.time() + 62)
    assert not everything.expired(time.time() * 2)


def test_unset_fields_and_removed_names_grant_nothing_and_stop_nothing(settings):
    write(
        settings,
        """tokens:
        - {name: a, hash: "sha256:aa", agents: [gone], workspaces: [gone], default_workspace: gone,
           cwd_fallback: false, mcp_servers: "", permissions: "", max_links: 0, map: {}}""",
    )
    token = load_tokens(settings)["a"]
    assert (token.mcp_servers, token.permissions, token.max_links) == ("remote", "", 8)
    assert token.granted(settings) == [] and not token.may_use("demo")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_edits_keep_comments(settings, newline):
    path = write(settings, COMMENTED.replace("\n", newline))
    create_token(settings, "new")
    revoke_token(settings, "old")
    assert list(load_tokens(settings)) == ["kept", "new"]
    comments = re.findall(r"#.*", COMMENTED)
    comments.insert(3, "# (The entry old was here, and has been removed.)")
    assert re.findall(r"#.*", path.read_text()) == comments


@pytest.mark.parametrize(
    "before",
    [
        "",
        "# Nothing yet.",
        "tokens: []\n",
        "tokens:\n",
        "{}\n",
        "tokens: [{name: a, hash: 'sha256:aa'}]",
        "tokens:\n    -\n      name: a\n      hash: sha256:aa",
        "---\ntokens:\n- name: a\n  hash: sha256:aa\n  user:\n...\n",
        "tokens:\n- name: a\n  hash: sha256:aa\n  user:\n- name: b\n  hash: sha256:bb\n  map:\n",
        "tokens:\n- name: a\n  hash: >-\n    sha256:aa\n- name: b\n  hash: sha256:bb\n",
        "tokens:\n- &a\n  name: a\n  hash: sha256:aa\n- <<: *a\n  name: b\n",
        "tokens:\n- name: a\n  hash: sha256:aa\n  agents: &x [demo]\n"
        "- name: b\n  hash: sha256:bb\n  agents: *x\n",
    ],
)
def test_any_layout_can_be_edited(settings, before):
    write(settings, before)
    expected = load_tokens(settings)
    for name in ("null", "é: #x"):
        expected[name] = create_token(settings, name)[1]
        assert load_tokens(settings) == expected
    for name in list(expected):
        revoke_token(settings, name)
        del expected[name]
        assert load_tokens(settings) == expected


def test_simultaneous_changes_are_all_kept(settings):
    names = [f"t{number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: create_token(settings, name), names))
    assert sorted(load_tokens(settings)) == names


@pytest.mark.parametrize(
    ("name", "options", "problem"),
    [
        ("taken", {}, "already a token"),
        ("fixed", {}, "already a token"),
        ("a\nb", {}, "printable"),
        ("a", {"agents": ["nope"]}, "no agent 'nope' .*demo"),
        ("a", {"agents": []}, "at least one"),
        ("a", {"workspaces": ["site"], "default_workspace": "blog"}, "one of the token's"),
    ],
)
def test_a_refused_token_changes_nothing(settings, name, options, problem):
    settings.tokens.append(Token(name="fixed", hash="sha256:aa"))
    create_token(settings, "taken")
    with pytest.raises(ActpError, match=problem):
        create_token(settings, name, **options)
    assert list(load_tokens(settings)) == ["fixed", "taken"]


def test_revoking_says_where_a_token_is(settings):
    settings.tokens.append(Token(name="fixed", hash="sha256:aa"))
    with pytest.raises(ActpError, match="in the settings file"):
        revoke_token(settings, "fixed")
    with pytest.raises(ActpError, match="no token 'other'"):
        revoke_token(settings, "other")


def test_a_damaged_file_is_reported_and_left_alone(settings):
    path = write(settings, "tokens:\n- name: a\n  hsah: x\n")
    with pytest.raises(ActpError, match=r"tokens\.yaml:3: .*`hash`"):
        create_token(settings, "b")
    assert path.read_text() == "tokens:\n- name: a\n  hsah: x\n"
