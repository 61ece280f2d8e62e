"""Many hosts behind one address. Hosts and gateways dial out to NATS, and meet only there.

    client -> gateway -> NATS -> host: the same doors, switchboard and policy as on one machine

bus        a connection to NATS that is kept up, and the subjects
stream     a socket's bytes over the bus, none lost or repeated
store      what the fleet remembers, in JetStream: tokens, hosts, and who keeps which
host       plugs into the server      member    a host's end of the bus
directory  which host a request means, and a stream to it
gateway    `actp gateway`             admin     what `actp fleet` and `actp token --fleet` do
paging     a page of the session list, joined from every host's
"""
