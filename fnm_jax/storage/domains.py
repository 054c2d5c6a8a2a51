"""Serialization of domains as a table of records, each of which references only earlier rows."""

import numpy as np

from fnm_jax.domains.ball import Ball
from fnm_jax.domains.box import Box, Interval
from fnm_jax.domains.curves import Curves, as_complex, as_points
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.mesh import Mesh
from fnm_jax.domains.names import Names, group_by_name
from fnm_jax.domains.operations import combine_shapes
from fnm_jax.domains.plane.region import PlanarRegion
from fnm_jax.domains.polygon import Polygon
from fnm_jax.domains.samples import Samples
from fnm_jax.domains.slit_mesh import SlitMesh, add_slits
from fnm_jax.domains.solids.solid import CsgSolid
from fnm_jax.storage.archive import Record, decode_array, get_row

OPERATORS_BY_TAG = {"difference": "-", "union": "|", "intersection": "&"}


class DomainTable:
    """The records of distinct domains, in dependency order."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._row_indices: dict[object, int] = {}

    def add(self, domain: Domain) -> int:
        """Add `domain` and its operands unless they are present, and return the row index of `domain`."""
        if domain not in self._row_indices:
            # A chain of set operations can exceed the recursion limit, so its results are added in a loop.
            intermediate_results = (
                domain.operation.get_operand_chain() if isinstance(domain, CsgSolid) else ()
            )
            for dependency in *intermediate_results, domain:
                if dependency not in self._row_indices:
                    self._append_record(dependency, self._encode_domain(dependency))
        return self._row_indices[domain]

    def _append_record(self, key: object, record: Record) -> None:
        self._row_indices[key] = len(self.records)
        self.records.append(record)

    def _encode_domain(self, domain: Domain) -> Record:
        match domain:
            case Interval():
                return {"type": "interval", **_encode_bounds(domain), "name": domain.name}
            case Box():
                return {"type": "box", **_encode_bounds(domain), "name": domain.name}
            case Ball():
                return {
                    "type": "ball",
                    **_encode_bounds(domain),
                    "radius": domain.radius,
                    "name": domain.name,
                }
            case Polygon():
                return {"type": "polygon", "vertices": domain.vertices, "name": domain.name}
            case PlanarRegion():
                return _encode_planar_region(domain)
            case Mesh():
                if domain.topology not in self._row_indices:
                    self._append_record(domain.topology, _encode_mesh(domain))
                slits = (
                    {"slits": sorted(domain.slit_names), "version": 3} if isinstance(domain, SlitMesh) else {}
                )
                return {
                    "type": "mesh part",
                    "mesh": self._row_indices[domain.topology],
                    "cells": np.flatnonzero(domain.cell_mask),
                    **slits,
                }
            case CsgSolid():
                first, operator, second = domain.operation
                (tag,) = (tag for tag, symbol in OPERATORS_BY_TAG.items() if symbol == operator)
                return {"type": tag, "first": self.add(first), "second": self.add(second)}
            case Samples():
                return {
                    "type": "samples",
                    "points": domain.points,
                    "weights": domain.weights,
                    "groups": domain.groups,
                }
        raise TypeError(f"A solution on a `domain` of type {type(domain).__name__} cannot be saved.")


def _encode_bounds(domain: Domain) -> Record:
    return {"lower": domain.lower.tolist(), "upper": domain.upper.tolist()}


def _encode_planar_region(region: PlanarRegion) -> Record:
    curves = region.outline
    return {
        "type": "outline",
        "starts": as_points(curves.starts),
        "ends": as_points(curves.ends),
        "centers": as_points(curves.centers),
        "radii": np.asarray(curves.radii, float),
        "parts": [
            {"names": sorted(names), "curves": curve_indices.tolist()}
            for names, curve_indices in group_by_name(curves.names).items()
        ],
        "tolerance": region.tolerance,
        "description": repr(region),
    }


def _encode_mesh(mesh: Mesh) -> Record:
    """Encode the full mesh, of which `mesh` may be a subset of the cells."""
    topology = mesh.topology
    return {
        "type": "mesh",
        "points": topology.points,
        "cells": topology.cells,
        "name": topology.name,
        "boundaries": list(topology.boundaries.items()),
        "regions": [(name, np.flatnonzero(cell_mask)) for name, cell_mask in topology.regions.items()],
    }


def decode_domains(records: list[Record]) -> list[Domain]:
    """Rebuild the domains of a `DomainTable`, in row order."""
    domains: list[Domain] = []
    for record in records:
        domains.append(_decode_domain(record, domains))
    return domains


def _decode_domain(record: Record, earlier_domains: list[Domain]) -> Domain:
    tag = record["type"]
    match tag:
        case "interval":
            return Interval(record["lower"][0], record["upper"][0], record["name"])
        case "box":
            return Box(record["lower"], record["upper"], record["name"])
        case "ball":
            return _decode_ball(record)
        case "polygon":
            return Polygon(record["vertices"], record["name"])
        case "outline":
            return _decode_planar_region(record)
        case "mesh":
            boundaries = dict(record["boundaries"])
            regions = dict(record["regions"])
            return Mesh(
                record["points"], record["cells"], record["name"], boundaries=boundaries, regions=regions
            )
        case "mesh part":
            mesh = get_row(earlier_domains, record["mesh"])
            cell_mask = np.isin(np.arange(len(mesh.cells)), record["cells"])
            return add_slits(
                mesh if cell_mask.all() else mesh.build_submesh(cell_mask), record.get("slits", ())
            )
        case "samples":
            return Samples(record["points"], record["weights"], record["groups"])
    if tag not in OPERATORS_BY_TAG:
        raise ValueError(f"it has a domain of the unknown type {tag!r}")
    first = get_row(earlier_domains, record["first"])
    second = get_row(earlier_domains, record["second"])
    return combine_shapes(first, OPERATORS_BY_TAG[tag], second)


def _decode_ball(record: Record) -> Ball:
    lower, upper = decode_array([record["lower"], record["upper"]], 2, None)
    ball = Ball((lower + upper) / 2, record["radius"], record["name"])
    # The center and radius reproduce the saved bounds only up to rounding error.
    ball.lower, ball.upper = lower, upper
    return ball


def _decode_planar_region(record: Record) -> PlanarRegion:
    radii = decode_array(record["radii"], None)
    starts, ends, centers = (
        as_complex(decode_array(record[key], len(radii), 2)) for key in ("starts", "ends", "centers")
    )
    names = np.full(len(radii), Names(), object)
    for part in record["parts"]:
        names[part["curves"]] = Names(part["names"])
    return PlanarRegion(
        Curves(starts, ends, centers, radii, names), str(record["description"]), tolerance=record["tolerance"]
    )
