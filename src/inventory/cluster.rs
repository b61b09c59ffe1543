//! `[cluster]`: the cluster's name and id, its Kubernetes version and the names of its API.

use std::net::IpAddr;

use semver::Version;
use serde::{Deserialize, Serialize};

use super::keys::section;
use super::parsers::{self, distinct};
use super::rules::{choice, list, text};
use super::{Endpoint, address, machines, vip};

/// How strict the cluster's settings are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    Default,
    /// The controls of the CIS Kubernetes Benchmark that need no judgement.
    Hardened,
}

const PROFILES: &[(&str, Profile)] = &[("default", Profile::Default), ("hardened", Profile::Hardened)];

/// How masters run etcd, the API server, the controller manager and the scheduler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ControlPlane {
    Services,
    StaticPods,
}

const CONTROL_PLANES: &[(&str, ControlPlane)] =
    &[("services", ControlPlane::Services), ("static-pods", ControlPlane::StaticPods)];

impl ControlPlane {
    fn is_default(&self) -> bool {
        *self == Self::Services
    }
}

section! {
    #[derive(Clone, Debug, PartialEq, Serialize)]
    pub struct Cluster {
        name: String = text("The cluster's name", parsers::name).required("\"prod\""),
        #[serde(skip_serializing_if = "Option::is_none")]
        id: Option<String> = text("Tells this cluster's machines from any other's", machines::cluster_id).optional(),
        kubernetes: Version = text("An exact release, such as \"1.34.3\"", parsers::version).required("\"1.34.3\""),
        profile: Profile = choice("\"hardened\" follows the CIS Kubernetes Benchmark", PROFILES).or(Profile::Default),
        #[serde(skip_serializing_if = "ControlPlane::is_default")]
        control_plane: ControlPlane =
            choice("How masters run etcd and the control plane", CONTROL_PLANES).or(ControlPlane::Services),
        domain: String = text("The DNS domain; \"cluster.local\" by default", parsers::dns_name).or("cluster.local"),
        cloud_provider: Option<String> = text("Such as \"external\"", parsers::dns_label).optional(),
        api_endpoint: Option<Endpoint> = text("Your own load balancer, as HOST[:PORT]", address::endpoint).optional(),
        #[serde(skip_serializing_if = "Option::is_none")]
        api_vip: Option<IpAddr> = text("A free address that floats between the masters", vip::address).optional(),
        /// Lower-case DNS names and IP addresses.
        cert_sans: Vec<String> =
            list("More names and addresses for the API certificate", parsers::certificate_name).map(distinct),
        namespaces: Vec<String> = list("Namespaces to create", parsers::dns_label).map(distinct),
    }
}
