"""Keeps a folder and a copy of it in step, on Git's plumbing. docs/internals/copies.md explains it.

Every call blocks, takes its store's lock, and raises ActpError with words for the user. A stream
is anything with `read(most)`, which returns b"" at the end, and `write(data)`.

On the client (`local`), with one store for each folder and server:

    checkout = Checkout(find_root(cwd), store)
    checkout.check()                            refuses a folder past the limits; sends nothing
    checkout.sync(stream, receive=False)        before a prompt: one round trip
    checkout.sync(stream, send=False, label=Label(session, turn))      after a tool call or turn
    checkout.sync(stream)                       both ways. Each returns an `Outcome`
    checkout.confirm(stream)                    before quitting, if the last sync brought work
    checkout.send_history(stream)               in the background, if `outcome.history_wanted`
    checkout.take(stream, copy=NAME)            also what waits; with `branch=`, only as commits
    checkout.undo(session), checkout.diff(session)

On the server (`copy`):

    copy = Copy(path, Limits(...), folder)
    copy.serve(stream)                          answers the client's calls until the stream ends
    copy.folder, copy.objects                   the agent writes the first and must read the second
    copy.mark(session), copy.diff(session)      what was changed there since the mark
    copy.changed_files(session)                 the same by file; `diff` also takes a `path`
    copy.fork(path, folder)                     a further copy, for a job; `build` may come later
    copy.exists(), copy.size(), copy.has_work(), copy.remove()
    Workspace(folder, store)                    any folder there: has mark, diff and fork too

local             the client's end                  copy        the server's end
repository        the user's repository             copy_git    the copy's .git, which is untrusted
selection         what may leave and enter          snapshot    a folder as a tree
merge             three-way merges                  apply       writes changes, through crashes
transfer          messages on a stream              records     what is stored, sent and reported
store             objects, state and the lock       git         runs Git
disk              files, never through a link      workspace   a folder that an agent writes
packs             lists, makes and takes in packs   receiving   a reply, on the client
pins              what changed rules kept back      marks       where sessions began
pruning           drops what nothing needs
"""
