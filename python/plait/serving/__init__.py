"""Prefill on one machine and decode on another: ships a Transformers cache layer by layer."""

from plait.serving.receiver import Arrival, CacheReceiver
from plait.serving.sender import CacheSender, Shipment

__all__ = ["Arrival", "CacheReceiver", "CacheSender", "Shipment"]
