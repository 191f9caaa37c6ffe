"""The run's paper/ folder: methods, references, a checklist, a flow diagram and figures for a journal."""
