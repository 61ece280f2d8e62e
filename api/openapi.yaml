openapi: 3.1.0
info:
  title: actp
  version: "1"
  description: >-
    The HTTP API of `actp serve` and `actp gateway`. Readers must ignore fields that they do not
    know. The frames of a link are in docs/reference/wire.md, ACP's transport and the harness route in
    docs/reference/clients.md, and AHP in docs/reference/ahp.md. The routes under /chat belong to the chat page alone.
  license: {name: Apache-2.0, identifier: Apache-2.0}
security: [{token: []}]
paths:
  /health:
    get:
      summary: Whether the server runs
      security: []
      responses:
        "200":
          description: It does.
          content:
            application/json:
              schema: {type: object, required: [ok], properties: {ok: {const: true}}}
  /api/v1/info:
    get:
      summary: The server's name and versions
      responses:
        "200":
          description: The server.
          content: {application/json: {schema: {$ref: "#/components/schemas/Info"}}}
        "401": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
  /metrics:
    get:
      summary: Prometheus metrics, if they are on and the token has no sandbox
      responses:
        "200":
          description: The text format.
          content: {text/plain: {schema: {type: string}}}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
  /api/v1/agents:
    parameters: [{$ref: "#/components/parameters/only"}]
    get:
      summary: The agents that this token may use
      responses:
        "200":
          description: The agents.
          content:
            application/json:
              schema:
                type: object
                required: [agents]
                properties:
                  agents: {type: array, items: {$ref: "#/components/schemas/Agent"}}
                  offline: {$ref: "#/components/schemas/Offline"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
  /api/v1/sessions:
    parameters:
      - name: agent
        in: query
        description: Only this agent's sessions. A gateway asks only the host that the name leads to.
        schema: {type: string}
      - {name: prefix, in: query, description: Only sessions whose id starts so., schema: {type: string}}
      - {name: title, in: query, description: Only sessions that were given this title., schema: {type: string}}
      - {name: user, in: query, description: Only this user's sessions., schema: {type: string}}
      - {name: live, in: query, description: Only sessions that are not stopped., schema: {type: boolean}}
      - name: limit
        in: query
        description: The most sessions in the answer. Without it, the whole list comes.
        schema: {type: integer, minimum: 1, maximum: 1000}
      - {name: cursor, in: query, description: An earlier answer's `nextCursor`., schema: {type: string}}
    get:
      summary: The sessions that this token may use, newest first
      responses:
        "200":
          description: The sessions.
          content:
            application/json:
              schema:
                type: object
                required: [sessions]
                properties:
                  sessions: {type: array, items: {$ref: "#/components/schemas/Session"}}
                  nextCursor:
                    type: string
                    description: >-
                      Present if more may follow. A session that changes between two pages moves to
                      the front of the list.
                  offline: {$ref: "#/components/schemas/Offline"}
        "400": {$ref: "#/components/responses/Refused"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
  /api/v1/agents/{agent}/jobs:
    parameters:
      - $ref: "#/components/parameters/agent"
      - $ref: "#/components/parameters/host"
    post:
      summary: Start jobs
      description: The answer comes once they are on the server's disk. The body may have 24 MiB.
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/JobRequest"}}}
      responses:
        "200":
          description: A session for each id.
          content:
            application/json:
              schema:
                type: object
                required: [sessions]
                properties:
                  sessions: {type: array, items: {$ref: "#/components/schemas/Session"}}
        "400": {$ref: "#/components/responses/Refused"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "409": {$ref: "#/components/responses/Refused"}
        "413": {$ref: "#/components/responses/Refused"}
        "429": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
  /api/v1/agents/{agent}/sessions/{id}/outcome:
    parameters:
      - $ref: "#/components/parameters/agent"
      - $ref: "#/components/parameters/id"
      - $ref: "#/components/parameters/host"
      - name: wait
        in: query
        description: While the work goes on, wait so many seconds for its `outcome` to change.
        schema: {type: integer, minimum: 0, maximum: 60, default: 0}
    get:
      summary: What came of any session's latest work
      responses:
        "200":
          description: The session.
          content: {application/json: {schema: {$ref: "#/components/schemas/Outcome"}}}
        "400": {$ref: "#/components/responses/Refused"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
  /api/v1/agents/{agent}/sessions/{id}/transcript:
    parameters:
      - $ref: "#/components/parameters/agent"
      - $ref: "#/components/parameters/id"
      - $ref: "#/components/parameters/host"
    get:
      summary: A session's history, without starting its agent
      responses:
        "200":
          description: One JSON-RPC notification a line, `session/update`, `_actp/turn` or `_actp/permission`.
          content: {application/x-ndjson: {schema: {type: string}}}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
  /api/v1/usage:
    get:
      summary: The turns, tokens and cost of the token's user
      description: A fleet's gateway adds up every host's, and names agents as HOST.AGENT.
      parameters:
        - {name: by, in: query, schema: {enum: [user, agent, session], default: user}}
        - {name: since, in: query, description: A duration such as 30d., schema: {type: string}}
      responses:
        "200":
          description: The groups, those with most tokens first, and their total.
          content:
            application/json:
              schema:
                type: object
                required: [usage, total]
                properties:
                  usage: {type: array, items: {$ref: "#/components/schemas/Usage"}}
                  total: {$ref: "#/components/schemas/Usage"}
                  offline: {$ref: "#/components/schemas/Offline"}
        "400": {$ref: "#/components/responses/Refused"}
        "401": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
  /api/v1/agents/{agent}/sessions/{id}/usage:
    parameters:
      - $ref: "#/components/parameters/agent"
      - $ref: "#/components/parameters/id"
      - $ref: "#/components/parameters/host"
    get:
      summary: One session's turns, tokens and cost
      responses:
        "200":
          description: Its totals.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Usage"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
  /api/v1/agents/{agent}/sessions/{id}/cancel:
    parameters:
      - $ref: "#/components/parameters/agent"
      - $ref: "#/components/parameters/id"
      - $ref: "#/components/parameters/host"
    post:
      summary: Cancel the session's job, or its running turn
      responses:
        "200":
          description: Whether there was one.
          content:
            application/json:
              schema: {type: object, required: [cancelled], properties: {cancelled: {type: boolean}}}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
  /api/v1/agents/{agent}/sessions/{id}:
    parameters:
      - $ref: "#/components/parameters/agent"
      - $ref: "#/components/parameters/id"
      - $ref: "#/components/parameters/host"
    delete:
      summary: Remove a session and its transcript
      responses:
        "200":
          description: It is removed. So is a job's copy, unless it is in use or has work waiting.
          content:
            application/json:
              schema:
                type: object
                required: [removed]
                properties:
                  removed: {const: true}
                  keptCopy: {type: string, description: The name of a job's copy that stays.}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "409": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
  /actp/v1/agents/{agent}/link:
    parameters:
      - $ref: "#/components/parameters/agent"
      - $ref: "#/components/parameters/host"
      - {name: Actp-Client-Name, in: header, schema: {type: string}}
      - {name: Actp-First-Message, in: header, schema: {type: string}}
      - {name: Actp-Link-Id, in: header, schema: {type: string}}
      - {name: Actp-Offer-Env, in: header, schema: {type: string}}
      - {name: Actp-Last-Seq, in: header, schema: {type: integer, minimum: 0}}
    get:
      summary: Open or resume a link, as a WebSocket
      responses:
        "101": {description: The link is attached.}
        "400": {$ref: "#/components/responses/Refused"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "409": {$ref: "#/components/responses/Refused"}
        "410": {$ref: "#/components/responses/Refused"}
        "426": {$ref: "#/components/responses/Refused"}
        "429": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
  /actp/v1/streams:
    parameters:
      - $ref: "#/components/parameters/host"
      - {name: agent, in: query, description: For a gateway to pick the host by., schema: {type: string}}
      - {name: Actp-Link-Id, in: header, schema: {type: string}}
      - {name: Actp-Services, in: header, schema: {type: string}}
    get:
      summary: Open or resume a link that carries only side streams, as a WebSocket
      responses:
        "101": {description: The link is attached.}
        "400": {$ref: "#/components/responses/Refused"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "410": {$ref: "#/components/responses/Refused"}
        "426": {$ref: "#/components/responses/Refused"}
        "429": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
  /acp/{agent}:
    parameters:
      - $ref: "#/components/parameters/agent"
      - $ref: "#/components/parameters/cwd"
      - $ref: "#/components/parameters/host"
      - name: Acp-Connection-Id
        in: header
        description: From the answer to `initialize`; needed by all but that and a WebSocket.
        schema: {type: string}
      - {name: Acp-Session-Id, in: header, schema: {type: string}}
    post:
      summary: Send one ACP message; `initialize` opens a connection
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Message"}}}
      responses:
        "200":
          description: The answer to `initialize`.
          headers: {Acp-Connection-Id: {required: true, schema: {type: string}}}
          content: {application/json: {schema: {$ref: "#/components/schemas/Message"}}}
        "202": {description: "It is taken, and any answer comes on the connection's stream."}
        "400": {$ref: "#/components/responses/Refused"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "413": {$ref: "#/components/responses/Refused"}
        "415": {$ref: "#/components/responses/Refused"}
        "429": {$ref: "#/components/responses/Refused"}
        "501": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
    get:
      summary: Read a connection's messages as events, or open a WebSocket with one message a frame
      parameters: [{name: Last-Event-ID, in: header, schema: {type: integer, minimum: 0}}]
      responses:
        "101": {description: The WebSocket is a new connection.}
        "200":
          description: One message an event, each with an `id`. A session's stream stays silent.
          content: {text/event-stream: {schema: {type: string}}}
        "400": {$ref: "#/components/responses/Refused"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "406": {$ref: "#/components/responses/Refused"}
        "409": {$ref: "#/components/responses/Refused"}
        "426": {$ref: "#/components/responses/Refused"}
        "429": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
    delete:
      summary: End a connection
      parameters: [{name: Acp-Connection-Id, in: header, required: true, schema: {type: string}}]
      responses:
        "202": {description: It has ended; a running turn goes on.}
        "400": {$ref: "#/components/responses/Refused"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
  /acp/{agent}/ws:
    parameters:
      - $ref: "#/components/parameters/agent"
      - $ref: "#/components/parameters/cwd"
      - $ref: "#/components/parameters/host"
    get:
      summary: The same WebSocket for `acpremote mirror`, which is sent no message over 1 MiB
      responses:
        "101": {description: The WebSocket is a new connection.}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "426": {$ref: "#/components/responses/Refused"}
        "429": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
  /agent/v1/harnesses:
    parameters: [{$ref: "#/components/parameters/only"}]
    get:
      summary: The agents that this token may use on the harness route; 404 while that is off
      responses:
        "200":
          description: Their names, sorted.
          content:
            application/json:
              schema:
                type: object
                required: [configured]
                properties: {configured: {type: array, items: {type: string}}}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
  /agent/v1/acp:
    parameters:
      - {name: harness, in: query, required: true, schema: {type: string}}
      - $ref: "#/components/parameters/cwd"
      - $ref: "#/components/parameters/host"
    get:
      summary: Open a WebSocket to an agent process that ends with it
      responses:
        "101": {description: The process is starting.}
        "400": {$ref: "#/components/responses/RefusedInWords"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/RefusedInWords"}
        "429": {$ref: "#/components/responses/RefusedInWords"}
        "503": {$ref: "#/components/responses/RefusedInWords"}
  /ahp:
    parameters: [{$ref: "#/components/parameters/host"}]
    get:
      security: [{token: []}, {tokenInQuery: []}]
      summary: Open a WebSocket that speaks the Agent Host Protocol
      responses:
        "101": {description: It waits for `initialize` or `reconnect`.}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "426": {$ref: "#/components/responses/Refused"}
        "429": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}
components:
  securitySchemes:
    token: {type: http, scheme: bearer}
    tokenInQuery: {type: apiKey, in: query, name: tkn}
  parameters:
    agent:
      name: agent
      in: path
      required: true
      description: An agent's id; at a gateway, also HOST.AGENT.
      schema: {type: string}
    only:
      name: agent
      in: query
      description: At a gateway, asks only the host that this agent's name leads to.
      schema: {type: string}
    host: {name: host, in: query, description: "At a gateway, the host.", schema: {type: string}}
    id: {name: id, in: path, required: true, schema: {type: string}}
    cwd: {name: cwd, in: query, description: Replaces every session's folder., schema: {type: string}}
  responses:
    RefusedInWords:
      description: Why, for a person. A gateway's own refusals are JSON.
      content:
        text/plain: {schema: {type: string}}
        application/json: {schema: {$ref: "#/components/schemas/Refusal"}}
    Refused:
      description: Why not.
      content: {application/json: {schema: {$ref: "#/components/schemas/Refusal"}}}
  schemas:
    Usage:
      type: object
      required: [turns, inputTokens, outputTokens, cachedTokens, totalTokens, cost]
      properties:
        user: {type: string}
        agent: {type: string}
        session: {type: string}
        turns: {type: integer}
        inputTokens: {type: integer}
        outputTokens: {type: integer}
        cachedTokens: {type: integer}
        totalTokens: {type: integer}
        cost:
          description: An amount for each currency. It is empty if no agent stated a cost.
          type: object
          additionalProperties: {type: number}
    Refusal:
      type: object
      required: [error, message]
      properties:
        error: {type: string, description: A stable code.}
        message: {type: string, description: For a person.}
    Offline:
      type: array
      description: At a gateway, the hosts that did not answer, and whose rows are missing.
      items: {type: string}
    Message:
      type: object
      description: A JSON-RPC request, notification or response.
      anyOf: [{required: [method]}, {required: [id, result]}, {required: [id, error]}]
    Info:
      type: object
      description: A gateway gives only the required fields.
      required: [version, wireVersions]
      properties:
        name: {type: string}
        version: {type: string}
        wireVersions: {type: array, items: {type: string}, description: Newest first.}
        promptTimeoutSeconds: {type: integer}
        sandboxed: {type: boolean, description: Whether this token's agents run in a sandbox.}
        publicUrl: {type: string, description: The tunnel's address.}
    Agent:
      type: object
      required: [id, status, workspaces]
      properties:
        id: {type: string}
        name: {type: string}
        description: {type: string}
        status: {enum: [ready, auth_required, unavailable, unknown]}
        host:
          type: [string, "null"]
          description: >-
            At a gateway, which lists each agent as HOST.AGENT and once more as AGENT. For the
            second it is the host that the user keeps, or null until one has been picked.
        authHint: {type: string}
        error: {type: string}
        workspaces:
          type: array
          items:
            type: object
            required: [name]
            properties: {name: {type: string}, default: {const: true}}
        agentInfo: {type: object}
        agentCapabilities: {type: object}
    JobRequest:
      type: object
      additionalProperties: false
      required: [prompt]
      properties:
        prompt: {type: [string, array], items: {type: object}, description: "Text, or ACP's content blocks."}
        ids:
          type: array
          description: >-
            A random UUID in lower case for each attempt; by default the server picks one. An id
            that is already one of this user's jobs starts nothing, so the request can be repeated.
          items: {type: string, format: uuid}
          minItems: 1
          maxItems: 50
        cwd: {type: string, description: "The folder to start from; by default the token's workspace."}
        here: {type: boolean, description: "`cwd` is in a client's copy: start from what that client last sent."}
        ownCopy: {type: boolean, description: Refuse a job that would work in the folder itself.}
        answer: {enum: ["yes", "no", null], description: For every permission request. Null asks a person.}
        check: {type: string, maxLength: 8000, description: A shell command to run after the turn.}
        retries: {type: integer, minimum: 0, maximum: 20, description: Further turns after a failed check.}
        setup:
          type: [string, "null"]
          maxLength: 8000
          description: A shell command to run first. Null runs `.actpsetup`, and an empty one runs nothing.
        model: {type: string}
        mode: {type: string}
        title: {type: string}
        batch: {type: string, maxLength: 200, description: Any name that jobs share if they are started together.}
    Outcome:
      allOf: [{$ref: "#/components/schemas/Session"}]
      required: [outcome, error, turns, check, cost, answer, changes]
      properties:
        error: {type: [string, "null"], description: Why it failed.}
        turns: {type: [integer, "null"], description: How many the job has begun.}
        check:
          type: [object, "null"]
          required: [command, passed, exitCode, output]
          properties:
            command: {type: string}
            passed: {type: boolean}
            exitCode: {type: [integer, "null"], description: Null if it ran out of time.}
            output: {type: string, description: The last 16 KiB.}
        cost:
          type: [object, "null"]
          description: The session's so far, if its agent states one.
          properties: {amount: {type: number}, currency: {type: string}}
        answer: {type: [string, "null"], description: The agent's last message. Null until the work ends.}
        changes:
          type: [object, "null"]
          description: The size of its diff. Null until the work ends, and outside Git.
          properties: {files: {type: integer}, added: {type: integer}, removed: {type: integer}}
    Session:
      type: object
      required: [id, agent, user, title, cwd, state, watchers, createdAt, updatedAt]
      properties:
        id: {type: string}
        agent: {type: string, description: "At a gateway, HOST.AGENT, or the name given in `?agent=`."}
        host: {type: string, description: At a gateway.}
        user: {type: string}
        title: {type: string}
        titleGiven: {type: boolean, description: Whether its user gave the title.}
        cwd: {type: string}
        here: {type: boolean, description: Whether that is the copy of a client's folder.}
        state: {enum: [waiting, running, idle, stopped]}
        outcome:
          description: How its latest work is going, or how it ended. Null if it has had none.
          enum: [queued, preparing, running, needs_you, checking, done, failed, cancelled, check_failed, null]
        job: {type: boolean, description: Whether it began as a job.}
        batch: {type: string, description: "Its job's, or empty."}
        watchers: {type: integer, description: Attached links that follow it.}
        createdAt: {type: number, description: Seconds since 1970.}
        updatedAt: {type: number, description: Seconds since 1970.}
