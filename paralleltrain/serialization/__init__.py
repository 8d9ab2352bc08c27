"""Turning objects into bytes, files' trees and copies, and back. Runs in every process."""
