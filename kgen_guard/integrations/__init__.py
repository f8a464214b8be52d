"""The verifier behind the interfaces of agents, trainers, test runners and servers."""
