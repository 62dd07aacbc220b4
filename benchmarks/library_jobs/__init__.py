"""The jobs of libraries.py: small fits of the kind that each library teaches, on synthetic data."""

from library_jobs import control, geometry, language, physics, probability

JOBS = [*geometry.JOBS, *probability.JOBS, *physics.JOBS, *control.JOBS, *language.JOBS]
