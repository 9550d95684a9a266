//! How a call divides into independent ones, and how several join into one, by the schema's parallel axes.

use super::pattern::Pattern;
use super::shapes::Bound;
use super::{Meta, Result, Role, Schema, Size, Value};

/// How a batch of calls becomes one call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batching {
    /// For each parameter, where the batch goes among its axes. One with `None` is the same for the whole batch.
    pub axes: Vec<Option<usize>>,
    /// Whether the batch becomes the outer part of that axis, and not an axis of its own.
    pub merges: bool,
}

/// A tensor of a call.
struct Member<'a, S> {
    pattern: &'a Pattern,
    shape: Vec<S>,
}

type Members<'a, S> = Vec<Option<Member<'a, S>>>;

/// Where a tensor has one of a group's axes.
struct Found<'a> {
    name: &'a str,
    span: std::ops::Range<usize>,
    is_run: bool,
    broadcasts: bool,
}

impl<S> Member<'_, S> {
    /// `Err` if it has them twice, or in arithmetic.
    fn find(&self, group: &[String]) -> Result<Option<Found<'_>>, ()> {
        let spans = self.pattern.spans(self.shape.len()).ok_or(())?;
        let mut found = self.pattern.axes.iter().zip(spans);
        let mut next = || found.find(|(axis, _)| axis.size.names().iter().any(|&it| group.iter().any(|own| own == it)));
        match (next(), next()) {
            (None, _) => Ok(None),
            (Some((axis, span)), None) => {
                Ok(Some(Found { name: axis.name().ok_or(())?, span, is_run: axis.is_run, broadcasts: axis.broadcasts }))
            }
            _ => Err(()),
        }
    }
}

impl Schema {
    /// The tensor at each position, and the groups of parallel axes that this call has.
    fn members<'a, S: Size>(
        &'a self,
        values: &'a [Value<Meta<S>>],
        saved: u32,
    ) -> Result<(Members<'a, S>, impl Iterator<Item = &'a [String]>)> {
        let tensors = self.wanted_results(values, saved)?.into_iter().zip(values).zip(&self.parameters);
        let members = tensors.map(|((result, value), parameter)| {
            let shape = result.map(|result| result.shape).or_else(|| Some(value.tensor()?.shape.clone()))?;
            Some(Member { pattern: self.pattern(parameter, values)?, shape })
        });
        let groups = self.parallel.iter().filter(|it| it.condition.as_ref().is_none_or(|it| self.holds(it, values)));
        Ok((members.collect(), groups.map(|group| group.axes.as_slice())))
    }

    /// Each way to split a call: for each parameter, the axis along which it is split. An input with `None` goes whole to
    /// each part, and such a result is the sum of theirs. `saved` is as for [`wanted_results`](Self::wanted_results).
    pub fn splits<S: Size>(&self, values: &[Value<Meta<S>>], saved: u32) -> Result<Vec<Vec<Option<usize>>>> {
        let (bound, (members, groups)) = (Bound::new(self, values)?, self.members(values, saved)?);
        let mut splits = Vec::new();
        for group in groups {
            let count = group.first().and_then(|name| bound.sizes(name).ok()).map_or(0, <[S]>::len);
            for from_end in (1..=count).rev() {
                let axis_of = |(at, member): (usize, &Option<Member<'_, S>>)| {
                    let Some(member) = member else { return Ok(None) };
                    let axis = member.find(group)?.and_then(|Found { name, span, .. }| {
                        let (axis, sizes) = (span.clone().nth_back(from_end - 1)?, bound.sizes(name).ok()?);
                        member.shape[axis].equals(sizes.iter().nth_back(from_end - 1)?).then_some(axis)
                    });
                    if axis.is_none() && self.parameters[at].role == Role::Updated { Err(()) } else { Ok(axis) }
                };
                splits.extend(members.iter().enumerate().map(axis_of).collect::<Result<Vec<_>, ()>>());
            }
        }
        Ok(splits)
    }

    /// How to make one call of many like this one, which differ in the tensors that `is_batched` marks. Another tensor
    /// that gets an axis is to be repeated along it.
    pub fn batching<S: Size>(
        &self,
        values: &[Value<Meta<S>>],
        saved: u32,
        is_batched: &[bool],
    ) -> Result<Option<Batching>> {
        let (bound, (members, mut groups)) = (Bound::new(self, values)?, self.members(values, saved)?);
        Ok(groups.find_map(|group| {
            let mut batching = Batching { axes: vec![None; members.len()], merges: true };
            for (at, member) in members.iter().enumerate().filter_map(|(at, it)| Some((at, it.as_ref()?))) {
                let parameter = &self.parameters[at];
                let varies = parameter.is_result() || is_batched.get(at) == Some(&true);
                match member.find(group).ok()? {
                    _ if parameter.role == Role::Updated => return None,
                    None if varies => return None,
                    None => {}
                    Some(Found { span, is_run, broadcasts: true, .. })
                        if !varies && (is_run || member.shape[span.clone()].iter().all(|it| it.equals(&1.into()))) => {}
                    Some(Found { name, span, is_run, .. }) => {
                        let (own, all) = (&member.shape[span.clone()], bound.sizes(name).ok()?);
                        if own.len() != all.len() || !is_run && !own[0].equals(&all[0]) {
                            return None;
                        }
                        (batching.axes[at], batching.merges) = (Some(span.start), !is_run);
                    }
                }
            }
            Some(batching)
        }))
    }
}
