"""Simulators as Gymnasium environments, their exact solutions, and loading of plug-ins."""
