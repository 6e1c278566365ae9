"""The adapter for a plain PyTorch loop: ``StepTimer``, which finds the steps from what torch is asked to do."""
