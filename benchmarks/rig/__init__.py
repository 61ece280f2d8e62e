"""What the tables share: a scripted agent, a fast client, the peers, and the printed table."""
