openapi: 3.1.0
info:
  title: actp
  version: "1"
  description: >-
    The HTTP API of `actp serve`. Readers must ignore fields that they do not know. The frames of a
    link are in docs/wire.md.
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
  /api/v1/agents:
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
                properties: {agents: {type: array, items: {$ref: "#/components/schemas/Agent"}}}
        "401": {$ref: "#/components/responses/Refused"}
  /api/v1/sessions:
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
                properties: {sessions: {type: array, items: {$ref: "#/components/schemas/Session"}}}
        "401": {$ref: "#/components/responses/Refused"}
  /api/v1/agents/{agent}/sessions/{id}/transcript:
    parameters: [{$ref: "#/components/parameters/agent"}, {$ref: "#/components/parameters/id"}]
    get:
      summary: A session's history, without starting its agent
      responses:
        "200":
          description: One JSON-RPC notification a line, `session/update`, `_actp/turn` or `_actp/permission`.
          content: {application/x-ndjson: {schema: {type: string}}}
        "401": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
  /api/v1/agents/{agent}/sessions/{id}/cancel:
    parameters: [{$ref: "#/components/parameters/agent"}, {$ref: "#/components/parameters/id"}]
    post:
      summary: Cancel the running turn
      responses:
        "200":
          description: Whether a turn was running.
          content:
            application/json:
              schema: {type: object, required: [cancelled], properties: {cancelled: {type: boolean}}}
        "401": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
  /api/v1/agents/{agent}/sessions/{id}:
    parameters: [{$ref: "#/components/parameters/agent"}, {$ref: "#/components/parameters/id"}]
    delete:
      summary: Remove a session and its transcript
      responses:
        "200":
          description: It is removed.
          content:
            application/json:
              schema: {type: object, required: [removed], properties: {removed: {const: true}}}
        "401": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "409": {$ref: "#/components/responses/Refused"}
  /actp/v1/agents/{agent}/link:
    parameters:
      - $ref: "#/components/parameters/agent"
      - {name: Actp-Client-Name, in: header, schema: {type: string}}
      - {name: Actp-Link-Id, in: header, schema: {type: string}}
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
components:
  securitySchemes:
    token: {type: http, scheme: bearer}
  parameters:
    agent: {name: agent, in: path, required: true, schema: {type: string}}
    id: {name: id, in: path, required: true, schema: {type: string}}
  responses:
    Refused:
      description: "`error` is a stable code, and `message` is for a person."
      content:
        application/json:
          schema:
            type: object
            required: [error, message]
            properties: {error: {type: string}, message: {type: string}}
  schemas:
    Info:
      type: object
      required: [version, wireVersions, promptTimeoutSeconds]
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
    Session:
      type: object
      required: [id, agent, user, title, cwd, state, watchers, createdAt, updatedAt]
      properties:
        id: {type: string}
        agent: {type: string}
        user: {type: string}
        title: {type: string}
        cwd: {type: string}
        state: {enum: [waiting, running, idle, stopped]}
        watchers: {type: integer, description: Attached links that follow it.}
        createdAt: {type: number, description: Seconds since 1970.}
        updatedAt: {type: number, description: Seconds since 1970.}
