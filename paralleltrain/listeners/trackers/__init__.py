"""Listeners that send a fit's figures to an experiment tracker."""
