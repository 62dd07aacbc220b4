"""The jobs of libraries.py: small fits of the kind that each library teaches, on synthetic data."""

from library_jobs import control, geometry, language, physics, probability, sequences, transport

JOBS = [job for area in (geometry, probability, transport, physics, control, sequences, language) for job in area.JOBS]
