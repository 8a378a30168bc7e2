"""From a call to a plan: its signature, what a planner sees and writes, and plans that cover a range of sizes."""
