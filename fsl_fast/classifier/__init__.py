"""`FewShotClassifier`: it fits, calibrates, advises, saves and exports."""
