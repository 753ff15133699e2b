"""AgentChaos's 65 configurations on the example agents, with and without Trueact."""
