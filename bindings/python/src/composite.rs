//! Launches whose arguments hold tensors and are none: tensor maps, structs, and what a kernel reaches through a table.

use mosaic::artifact::{Param, ParamType};
use mosaic::runtime::{self, Arg, Stream, Swizzle, TensorMap, TensorMapOptions, check_count, lay_out_struct};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use crate::error::{Failure, Result};

/// How an argument is made from the plain ones, by their positions.
enum Recipe {
    Plain,
    Map(Vec<usize>, TensorMapOptions),
    /// Its size, and the bytes of each field or the position of its tensor.
    Struct(usize, Vec<std::result::Result<Vec<u8>, usize>>),
}

/// Arguments, as plain ones. Each keeps its position, and the tensors of structs come after them.
pub struct Flattened<'py> {
    pub params: Vec<Param>,
    pub objects: Bound<'py, PyTuple>,
    pub recipes: Recipes,
}

pub struct Recipes(Vec<Recipe>);

pub fn is_composite(param: &Param) -> bool {
    matches!(param.ty, ParamType::TensorMap | ParamType::Bytes(_))
}

fn map(object: &Bound<'_, PyAny>) -> Result<Recipe> {
    if !object.hasattr("nan_fill")? {
        return Err(Failure::invalid(format!(
            "expected a `mosaic.TensorMap`, and got a `{}`",
            object.get_type().name()?
        )));
    }
    let options = TensorMapOptions::default().swizzle(Swizzle::of_bytes(object.getattr("swizzle")?.extract()?)?);
    let options = if object.getattr("nan_fill")?.is_truthy()? { options.nan_fill() } else { options };
    Ok(Recipe::Map(object.getattr("box")?.extract()?, options))
}

/// The bytes of a field, unless it is a tensor.
fn field(object: &Bound<'_, PyAny>) -> Result<Option<Vec<u8>>> {
    if object.is_instance_of::<PyBytes>() {
        Ok(Some(object.extract()?))
    } else if object.hasattr("__dlpack__")? {
        Ok(None)
    } else if object.hasattr("tobytes")? {
        Ok(Some(object.call_method0("tobytes")?.extract()?))
    } else {
        Err(Failure::invalid(format!("a field must be a tensor, a NumPy scalar or bytes, and is {object:?}")))
    }
}

pub fn flatten<'py>(
    params: &[Param],
    args: &Bound<'py, PyTuple>,
    reach: Vec<Bound<'py, PyAny>>,
) -> Result<Flattened<'py>> {
    check_count(params, args.len())?;
    let (mut plain, mut objects): (_, Vec<_>) = (params.to_vec(), args.iter().collect());
    let mut recipe = |index: usize| {
        let object = objects[index].clone();
        match params[index].ty {
            ParamType::TensorMap => map(&object).and_then(|recipe| {
                (plain[index].ty, objects[index]) = (ParamType::Pointer, object.getattr("tensor")?);
                Ok(recipe)
            }),
            ParamType::Bytes(size) => {
                (plain[index].ty, objects[index]) =
                    (ParamType::Pointer, pyo3::types::PyInt::new(args.py(), 0).into_any());
                let fields = object.cast::<PyTuple>().map_or(vec![object.clone()], |fields| fields.iter().collect());
                let read = |object: Bound<'py, PyAny>| {
                    Ok(field(&object)?.ok_or_else(|| {
                        objects.push(object);
                        objects.len() - 1
                    }))
                };
                Ok(Recipe::Struct(size, fields.into_iter().map(read).collect::<Result<_>>()?))
            }
            _ => Ok(Recipe::Plain),
        }
    };
    let recipes = (0..params.len()).map(|index| recipe(index).map_err(|it| it.context(Param::describe(params, index))));
    let recipes = Recipes(recipes.collect::<Result<_>>()?);
    objects.extend(reach);
    plain.resize(objects.len(), Param::default());
    Ok(Flattened { params: plain, objects: PyTuple::new(args.py(), objects)?, recipes })
}

impl Recipes {
    /// Calls `launch` with the kernel's own arguments.
    pub fn with_args(
        &self,
        stream: &Stream,
        plain: &[Arg<'_>],
        launch: impl FnOnce(&[Arg<'_>]) -> runtime::Result<()>,
    ) -> runtime::Result<()> {
        let view = |index: usize| match plain[index] {
            Arg::Tensor(view) => Ok(view),
            _ => Err(runtime::Error::invalid("a tensor map needs a tensor")),
        };
        let (mut maps, mut structs) = (Vec::new(), Vec::new());
        for (index, recipe) in self.0.iter().enumerate() {
            match recipe {
                Recipe::Plain => {}
                Recipe::Map(tile, options) => {
                    maps.push((index, TensorMap::of_raw(stream.device(), view(index)?, tile, *options)?));
                }
                Recipe::Struct(size, fields) => {
                    let address = |tensor: usize| Ok(view(tensor)?.address().to_le_bytes().to_vec());
                    let fields = fields.iter().map(|field| field.clone().or_else(address));
                    structs.push((index, lay_out_struct(&fields.collect::<runtime::Result<Vec<_>>>()?, *size)?));
                }
            }
        }
        let mut args = plain[..self.0.len()].to_vec();
        maps.iter().for_each(|(index, map)| args[*index] = Arg::TensorMap(map));
        structs.iter().for_each(|(index, bytes)| args[*index] = Arg::Bytes(bytes));
        launch(&args)
    }
}
